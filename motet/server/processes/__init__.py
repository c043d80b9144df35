"""The processes of `motet serve`: one supervisor, one engine, and one or more workers.

```
                         ┌─▶ worker ◀═╗
clients ─▶ supervisor ───┼─▶ worker ◀═╬═▶ engine
           (accepts)     └─▶ worker ◀═╝
```

The supervisor accepts each connection and passes its socket to a worker. After that, no request
or audio goes through the supervisor. A worker is a whole front end, with its own socket to the
engine. One interpreter could not encode all the audio that a GPU makes.
"""
