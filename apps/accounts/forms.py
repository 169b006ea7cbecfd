from datetime import timedelta
from typing import Any

from django import forms
from django.contrib.auth import forms as auth_forms

from apps.accounts.models import MAX_TOKEN_DAYS, TOKEN_DAYS, Invitation, Role, Scope, Team, Token, User


class JoinForm(auth_forms.UserCreationForm):
    class Meta:
        model = User
        fields = ["username"]
        field_classes = {"username": auth_forms.UsernameField}
        help_texts = {"username": "Shown beside your tasks and kernels."}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["password1"].help_text = "At least 10 characters."
        self.fields["password2"].help_text = ""


class InvitationForm(forms.ModelForm):
    class Meta:
        model = Invitation
        fields = ["invitee", "role", "teams"]
        labels = {"invitee": "Who is it for?"}
        widgets = {"teams": forms.CheckboxSelectMultiple}


class TeamForm(forms.ModelForm):
    class Meta:
        model = Team
        fields = ["name", "monthly_budget"]
        labels = {"name": "Team name"}


class PersonForm(forms.ModelForm):
    class Meta:
        model = User
        fields = ["role", "teams", "is_active"]
        labels = {"is_active": "May sign in and use tokens"}
        help_texts = {"is_active": ""}
        widgets = {"teams": forms.CheckboxSelectMultiple}

    def __init__(self, *args: Any, admin: User, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance == admin:
            self.fields["role"].disabled = self.fields["is_active"].disabled = True
            self.fields["role"].help_text = "Only another admin can change your role."


class TokenForm(forms.Form):
    name = forms.CharField(max_length=80, help_text="Where you will use it.")
    scope = forms.Field()
    days = forms.IntegerField(label="Days until it expires", min_value=1, max_value=MAX_TOKEN_DAYS, initial=TOKEN_DAYS)

    def __init__(self, *args: Any, user: User, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.user = user
        scopes = [(value, label) for value, label in Scope.choices if user.has_role(Role(value))]
        self.fields["scope"] = forms.TypedChoiceField(choices=scopes, coerce=int)

    def issue(self) -> str:
        data = self.cleaned_data
        return Token.objects.create(self.user, timedelta(data["days"]), name=data["name"], scope=data["scope"])[1]
