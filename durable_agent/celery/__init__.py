"""What the engine asks of Celery: routes, headers, requests, results and wake-up messages."""
