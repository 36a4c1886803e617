"""All that the engine knows of Celery: canvases, options, routes, headers and results."""
