from apps.benchmarks.models.boards import Board
from apps.benchmarks.models.devices import Device
from apps.benchmarks.models.evaluations import Evaluation
from apps.benchmarks.models.tasks import Kernel, Task, TaskRevision, Visibility

__all__ = ["Board", "Device", "Evaluation", "Kernel", "Task", "TaskRevision", "Visibility"]
