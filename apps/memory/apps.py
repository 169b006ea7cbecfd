from django.apps import AppConfig


class MemoryConfig(AppConfig):
    name = "apps.memory"

    def ready(self) -> None:
        from apps.memory import signals  # noqa: F401
