"""Run the `leantrain-gemm` command."""

from ._cli.commands import main

if __name__ == "__main__":
    main()
