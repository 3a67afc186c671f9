"""Users' own objects, each on an actor of its own, and the proxies that call them."""
