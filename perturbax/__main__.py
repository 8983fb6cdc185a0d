"""`python -m perturbax`."""

from perturbax.cli import main

if __name__ == "__main__":
    main()
