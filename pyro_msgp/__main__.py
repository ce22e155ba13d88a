"""``python -m pyro_msgp`` runs the demo."""

import argparse
import time
from pathlib import Path


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m pyro_msgp", description="Fit, sample and diagnose a multiscale GP, and save pictures."
    )
    parser.add_argument("--out", type=Path, default=Path("pyro_msgp_demo"), help="the folder for the pictures")
    parser.add_argument("--quick", action="store_true", help="a smoke test, too short for its numbers to count")
    options = parser.parse_args(argv)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder for the pictures: {error}")

    began = time.perf_counter()
    # Imported late, so that --help answers at once.
    from ._demo import bumps, scales, terrain

    paths = []
    for name, part in [("scales", scales), ("bumps", bumps), ("terrain", terrain)]:
        paths.append((options.out / f"{name}.png").resolve())
        part(options.quick).savefig(paths[-1], dpi=110)
    print(f"\nDone in {time.perf_counter() - began:.0f} s. Pictures:", *paths, sep="\n  ")


if __name__ == "__main__":
    main()
