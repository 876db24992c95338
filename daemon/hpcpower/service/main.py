"""The hpcpowerd command."""

import os
from pathlib import Path

import click

from hpcpower.domain.errors import HpcpowerError, InputError


@click.command(epilog="Exit codes: 0 stopped cleanly, 1 could not start, 2 bad configuration.")
@click.version_option(package_name="hpcpower")
@click.option("--config", "path", envvar="HPCPOWER_CONFIG", type=click.Path(path_type=Path), help="A TOML file.")
@click.option("--state-dir", envvar="HPCPOWER_STATE_DIR", type=click.Path(path_type=Path), help="Use this store.")
@click.option("--check", is_flag=True, help="Print the configuration in force as JSON, and exit.")
def main(path: Path | None, state_dir: Path | None, check: bool) -> None:
    """Answer the scheduler's submit plugin, learn from finished jobs, and hold the power budget."""
    # Before the libraries load: the controller's cores are not ours to fill, and children only ever exec.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GRPC_ENABLE_FORK_SUPPORT="0")
    from hpcpower.app.config import load_config

    try:
        config = load_config(path, state_dir)
        if check:
            click.echo(config.model_dump_json(indent=2))
            return
        from hpcpower.service.daemon import serve

        serve(config)
    except HpcpowerError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from error


if __name__ == "__main__":
    main()
