from tests.settings import *  # noqa: F403
from tests.settings import DATABASES, INSTALLED_APPS

DATABASES = {"default": DATABASES["default"]}
INSTALLED_APPS = ["unfold", *INSTALLED_APPS]
