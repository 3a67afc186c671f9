"""Runs an op that a back end has no kernel for, by its library call or its composite."""
