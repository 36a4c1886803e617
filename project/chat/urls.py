from django.contrib.auth.views import LoginView
from django.urls import path

from project.chat.views import chat_page

urlpatterns = [
    path("chat/", chat_page, name="chat"),
    path("accounts/login/", LoginView.as_view(template_name="chat/login.html", next_page="chat")),
]
