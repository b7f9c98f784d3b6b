"""The entry point of archives packed with `--defense none`."""

from flowguard.handlers.adapter import Handler

handle = Handler("none")
