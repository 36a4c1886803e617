from django.apps import apps
from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import include, path
from django.views.generic import RedirectView

admin.site.site_header = admin.site.site_title = "Support desk"

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/", admin.site.urls),
    path("durable/", include("durable_agent.urls")),
    path("durable/", include("durable_agent.monitoring.urls")),
    # Enough for a site on loopback. In production, let the web server serve these.
    path("static/<path:path>", serve, {"insecure": True}),
]
if apps.is_installed("project.chat"):
    urlpatterns.append(path("", include("project.chat.urls")))
