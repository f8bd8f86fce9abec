"""`python -m sharded_tbe.bench`, which is `sharded-tbe bench` with tracebacks."""

from sharded_tbe.bench.command import app

if __name__ == "__main__":
    app()
