"""The paged KV cache: who owns which page, and the pages themselves."""
