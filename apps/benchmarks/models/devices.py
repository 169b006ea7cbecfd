import msgspec
from django.db import models

from apps.benchmarks.judge.verdict import DeviceInfo


class DeviceManager(models.Manager["Device"]):
    def register(self, info: DeviceInfo) -> "Device":
        details = {"kind": info.kind, "stack": info.stack, "details": msgspec.to_builtins(info)}
        return self.update_or_create(name=info.name, defaults=details)[0]


class Device(models.Model):
    """A device model. Every card of one model serves the same queue and the same boards."""

    name = models.CharField(max_length=200, unique=True)
    kind = models.CharField(max_length=8, choices=[("cuda", "GPU"), ("cpu", "CPU")])
    stack = models.CharField(max_length=200, help_text="The software that its workers last reported.")
    details = models.JSONField()

    objects = DeviceManager()

    class Meta:
        ordering = ["-kind", "name"]

    def __str__(self) -> str:
        return self.name

    @property
    def info(self) -> DeviceInfo:
        return msgspec.convert(self.details, DeviceInfo)
