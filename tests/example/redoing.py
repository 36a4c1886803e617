"""For the end of a script in the site's shell: redo each step of each assistant's finished run."""

REDO_EACH_STEP = """
for run in Run.objects.all():
    for step in run.steps.current():
        durable_agent.revise(run, redo=[step.name])
        run_here(run.pk)
        for approval in run.approvals.pending():
            durable_agent.reject(approval, user=User.objects.get(), note="Again.")
            run_here(run.pk)
        run.refresh_from_db()
        assert run.state == "completed", (step.name, run.detail)
"""
