from types import SimpleNamespace

from durable_agent import WorkflowTask
from durable_agent.models import BudgetUsage
from tests.docs.pages import follows


@follows("budgets.md")
def test_budgets(page, durable, drained, task):
    answer = SimpleNamespace(price="0.30", tokens=10, hits=["hit"])
    page.given(provider=SimpleNamespace(search=lambda query: answer))
    page.run("def search")

    def support_agent(message: str) -> list[str]:
        return [hit for _ in range(3) for hit in page.search(message)]

    page.given(support_agent=task(WorkflowTask, support_agent))
    page.run("run = start(")
    assert drained().reason == "budget"
    page.run("set_budget(")
    assert drained().result == ["hit"] * 3
    assert BudgetUsage.objects.get().max_tokens == 200_000
