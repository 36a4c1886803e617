"""The test site under django-unfold. It runs in a process of its own."""
