"""`python -m leaselet` is the `leaselet` command."""

from leaselet.cli import main

if __name__ == "__main__":
    main(prog_name="leaselet")
