"""The manual: its Python is executed, its commands are parsed, and its links are followed.

A new Python block fails its page's test until that test executes it, with
`page.run("some of its text")`. Give it the names that it leaves to the reader with `page.given()`.
"""
