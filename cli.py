"""The `eavae` command, run from a checkout."""

from pyro_eavae.cli import main

if __name__ == "__main__":
    main()
