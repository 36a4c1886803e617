"""The page on showing a run's progress. tests/web drives its template in a browser."""

from durable_agent import StepTask
from tests.docs.pages import follows
from tests.support.feeds import stored


@follows("watching.md")
def test_watching(page, drained, server, task):
    def search(question: str) -> list[str]:
        return ["Cards take a week."]

    page.given(search=task(StepTask, search))
    page.run("def answer")
    page.run("urlpatterns")
    run = drained(page.names["run"])
    events = [("searching", None), ("found", {"articles": 1}), ("answer", "Hello there.")]
    assert stored(run) == events
