"""The FastAPI front end: routes, access, errors, metrics and the life of the process."""
