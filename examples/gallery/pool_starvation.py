"""Reports wait for pages that are queued on the same pool, until no thread is left to run them."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor

from tensact.testing import Scene


class Reports:
    def __init__(self, pool: Executor) -> None:
        self.pool = pool

    def request(self, pages: list[str]) -> Future[str]:
        return self.pool.submit(self.render, pages)

    def render(self, pages: list[str]) -> str:
        rendered = [self.pool.submit(str.title, page) for page in pages]
        return ", ".join([page.result() for page in rendered])


class InlineReports(Reports):
    def render(self, pages: list[str]) -> str:
        return ", ".join([page.title() for page in pages])


def scenario(scene: Scene, app: type[Reports]) -> None:
    with ThreadPoolExecutor(2) as pool:
        reports = app(pool)
        sales = reports.request(["north", "south"])
        costs = reports.request(["rent"])
        assert (sales.result(), costs.result()) == ("North, South", "Rent")


BUGGY, FIXED = Reports, InlineReports
OPTIONS = {"devices": 0}
