from typing import Any
from uuid import uuid4

from django import forms
from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from durable_agent import notify, start
from durable_agent.models import Run
from project.chat.models import Chat
from project.chat.tasks import conversation


class MessageForm(forms.Form):
    text = forms.CharField(label="Your message", max_length=2_000)
    text.widget.attrs.update(autofocus=True, autocomplete="off")
    key = forms.CharField(initial=uuid4, widget=forms.HiddenInput)


@login_required
def chat_page(request: HttpRequest) -> HttpResponse:
    form = MessageForm(request.POST or None)
    if form.is_valid():
        send(request.user, **form.cleaned_data)
        return redirect("chat")
    chat = Chat.objects.filter(customer=request.user.pk).first()
    return render(request, "chat/chat.html", {"form": form, "chat": chat})


@transaction.atomic
def send(user: Any, text: str, key: str) -> None:
    """With the form's key, a double submit is one message. With `emit`, the page shows it now."""
    chat, _ = Chat.objects.select_for_update().get_or_create(customer=user)
    run = Run.objects.filter(pk=chat.run_id).first() if chat.run_id else None
    if not (run and notify(run, "message", text, key=key, emit=True)):  # It has ended.
        title, about = f"Chat with {user}", user.email or user.get_username()
        chat.run_id = start(conversation.s(user.email), by=user, title=title, about=about).id
        chat.save()
        notify(chat.run_id, "message", text, key=key, emit=True)
