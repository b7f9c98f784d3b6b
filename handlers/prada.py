"""The entry point of archives packed with `--defense prada`."""

from flowguard.handlers.adapter import Handler

handle = Handler("prada")
