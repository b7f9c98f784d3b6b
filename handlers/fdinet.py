"""The entry point of archives packed with `--defense fdinet`."""

from flowguard.handlers.adapter import Handler

handle = Handler("fdinet")
