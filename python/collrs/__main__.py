"""Runs the `collrs` command."""

from _collrs_command import main

if __name__ == "__main__":
    main()
