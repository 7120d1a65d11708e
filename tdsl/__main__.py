"""`python -m tdsl`, which is the `tdsl` command."""

from tdsl.inspector.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
