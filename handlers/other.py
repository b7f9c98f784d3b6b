"""The entry point of archives with any other defense, such as a user's module:Class."""

from flowguard.handlers.adapter import Handler

handle = Handler()
