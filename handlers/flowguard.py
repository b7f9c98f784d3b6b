"""The entry point of archives packed with `--defense flowguard`."""

from flowguard.handlers.adapter import Handler

handle = Handler("flowguard")
