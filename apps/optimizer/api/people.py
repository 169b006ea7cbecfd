"""People, teams, invitations and tokens."""

from datetime import timedelta
from typing import Any

from django.db.models import IntegerChoices, Q, QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, permissions, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.accounts.api import Admins, AdminsWrite, require_scoped
from apps.accounts.models import MAX_TOKEN_DAYS, TOKEN_DAYS, Invitation, Role, Scope, Team, Token, User
from apps.benchmarks.api.serializers import Id, TeamSerializer, name
from apps.benchmarks.api.views import Rows


class Named(serializers.ChoiceField):
    """A role or a scope, by its name in lower case."""

    def __init__(self, levels: type[IntegerChoices], **options: Any) -> None:
        self.levels = levels
        super().__init__([level.name.lower() for level in levels], **options)

    def to_internal_value(self, data: Any) -> IntegerChoices:
        return self.levels[super().to_internal_value(data).upper()]

    def to_representation(self, value: int) -> str:
        return self.levels(value).name.lower()


class PersonSerializer(serializers.ModelSerializer):
    role = Named(Role)
    teams = Id(queryset=Team.objects.all(), many=True)

    class Meta:
        model = User
        fields = ["id", "username", "role", "teams", "is_active"]
        read_only_fields = ["username"]

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        if self.instance == self.context["request"].user:
            for field in ("role", "is_active"):
                if field in data and data[field] != getattr(self.instance, field):
                    raise serializers.ValidationError({field: "Only another admin can change this for you."})
        return data


class TeamBudgetSerializer(TeamSerializer):
    class Meta:
        model = Team
        fields = [*TeamSerializer.Meta.fields, "monthly_budget"]


class InvitationSerializer(serializers.ModelSerializer):
    role = Named(Role, required=False, help_text="By default, engineer.")
    teams = Id(queryset=Team.objects.all(), many=True, required=False)
    sender = name("sender.username")

    class Meta:
        model = Invitation
        fields = ["id", "invitee", "role", "teams", "sender", "expires_at"]
        read_only_fields = ["expires_at"]


class LinkSerializer(serializers.Serializer):
    link = serializers.CharField(help_text="Shown this once.")


class SentInvitationSerializer(LinkSerializer, InvitationSerializer):
    class Meta:
        model = Invitation
        fields = [*InvitationSerializer.Meta.fields, "link"]


class TokenSerializer(serializers.ModelSerializer):
    key = serializers.CharField(source="token_key", read_only=True)
    scope = Named(Scope)
    days = serializers.IntegerField(write_only=True, min_value=1, max_value=MAX_TOKEN_DAYS, default=TOKEN_DAYS)
    expires_at = serializers.DateTimeField(source="expiry", read_only=True, allow_null=True)

    class Meta:
        model = Token
        fields = ["key", "name", "scope", "days", "expires_at", "last_used_at"]
        read_only_fields = ["last_used_at"]


class IssuedTokenSerializer(TokenSerializer):
    secret = serializers.CharField(help_text="Shown this once.")

    class Meta:
        model = Token
        fields = [*TokenSerializer.Meta.fields, "secret"]


class Administered(Rows):
    permission_classes = [AdminsWrite]

    def partial_update(self, request: Request, pk: int) -> Response:
        serializer = self.get_serializer(self.get_object(), request.data, partial=True)
        serializer.is_valid(raise_exception=True)
        serializer.save()
        return Response(serializer.data)


class Teams(mixins.CreateModelMixin, Administered):
    """The teams of the organization. Admins add and rename them, and set their budgets."""

    queryset = Team.objects.all()
    serializer_class = TeamBudgetSerializer


class People(Administered):
    """Everyone with an account. Admins change roles and teams, and close accounts."""

    queryset = User.objects.prefetch_related("teams")
    serializer_class = PersonSerializer
    filterset_fields = ["username", "is_active"]

    @extend_schema(request=None, responses=LinkSerializer)
    @action(["post"], detail=True)
    def password(self, request: Request, pk: int) -> Response:
        """Make a link at which this person sets a new password."""
        return Response({"link": request.build_absolute_uri(self.get_object().password_link())})


class Invitations(mixins.DestroyModelMixin, Rows):
    """The invitations that still work. For admins."""

    queryset = Invitation.objects.select_related("sender").prefetch_related("teams")
    serializer_class = InvitationSerializer
    permission_classes = [Admins]

    def get_queryset(self) -> QuerySet:
        return self.queryset.open()

    @extend_schema(responses={201: SentInvitationSerializer})
    def create(self, request: Request) -> Response:
        details = self.read(InvitationSerializer)
        teams = details.pop("teams", [])
        invitation = Invitation(sender=request.user, **details)
        link = request.build_absolute_uri(invitation.issue())
        invitation.teams.set(teams)
        return Response({**InvitationSerializer(invitation).data, "link": link}, status=201)


class Tokens(mixins.ListModelMixin, mixins.DestroyModelMixin, viewsets.GenericViewSet):
    """The caller's own tokens. A token can revoke only itself and those that it made."""

    queryset = Token.objects.none()
    serializer_class = TokenSerializer
    permission_classes = [permissions.IsAuthenticated]
    pagination_class = None
    lookup_field, lookup_url_kwarg, lookup_value_converter = "token_key", "key", "slug"

    def get_queryset(self) -> QuerySet:
        if getattr(self, "swagger_fake_view", False):
            return self.queryset
        own, caller = Token.objects.filter(user=self.request.user), self.request.auth
        return own.filter(Q(pk=caller.pk) | Q(maker=caller)) if caller and self.action == "destroy" else own

    @extend_schema(responses={201: IssuedTokenSerializer})
    def create(self, request: Request) -> Response:
        """Make a token. It has no higher scope than the token that makes it, and ends when that one does."""
        asked, maker = TokenSerializer(data=request.data), request.auth
        asked.is_valid(raise_exception=True)
        life = timedelta(asked.validated_data.pop("days"))
        require_scoped(request, Role(asked.validated_data["scope"]))
        token, secret = Token.objects.create(request.user, life, maker=maker, **asked.validated_data)
        if maker and maker.expiry and maker.expiry < token.expiry:
            token.expiry = maker.expiry
            token.save(update_fields=["expiry"])
        return Response({**TokenSerializer(token).data, "secret": secret}, status=201)
