"""The entry point of archives made by `wrap`."""

from flowguard.handlers.wrapper import Wrapper

handle = Wrapper()
