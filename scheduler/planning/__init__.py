"""Deciding which tasks a training runs next."""
