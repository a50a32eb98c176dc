"""`python -m cmae_reid`, the same as `cmae-reid`."""

from cmae_reid.cli import main

if __name__ == "__main__":
    main()
