"""The example is a pytest file, whose tests are collected from here."""

from test_own_scenario import *  # noqa: F403
