"""Devices in other processes: proxies in the app, the same actors in a worker, a link between."""
