"""The overview's entry on the admin's home page and in its sidebar, which list only models."""

from typing import Any

from django.apps import apps
from django.apps.registry import Apps
from django.core.exceptions import PermissionDenied
from django.db import models
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from durable_agent.admin.base import ModelAdmin


class Overview(models.Model):
    """A dummy model in its own registry, so it has no table, migration or permission."""

    class Meta:
        app_label = "durable_agent"
        apps = Apps(installed_apps=())
        managed = False
        verbose_name_plural = "overview"

    def __str__(self) -> str:
        return "overview"


class OverviewAdmin(ModelAdmin):
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="durable_agent_overview_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.get_model_perms(request)["view"]:
            raise PermissionDenied
        return self.admin_site.app_index(request, self.opts.app_label)

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        """It is listed for whoever may open any other page of this app."""
        site, ours = self.admin_site, apps.get_app_config(self.opts.app_label)
        pages = [site.get_model_admin(one) for one in ours.get_models() if site.is_registered(one)]
        may_view = any(one.has_view_permission(request) for one in pages)
        return {"add": False, "change": False, "delete": False, "view": may_view}
