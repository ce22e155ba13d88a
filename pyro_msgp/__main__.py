"""``python -m pyro_msgp`` runs the demo."""

from ._demo import main

if __name__ == "__main__":
    main()
