"""The entry point of archives packed with `--defense flowguard-ode`."""

from flowguard.handlers.adapter import Handler

handle = Handler("flowguard-ode")
