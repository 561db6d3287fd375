"""`python -m fxlathe` is the `fxlathe` command."""

from fxlathe._cli import main

raise SystemExit(main())
