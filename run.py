"""The command line, from a checkout. Installed, the same program is `gtdp`."""

from gtdp_jax.cli import main

if __name__ == "__main__":
    main()
