# The public names. Type checkers read this file, and `__init__.py` makes `__all__` from it.

from .alone import view as view
from .course.class_chart import class_chart as class_chart
from .course.exercises import check as check
from .course.marking import Exercise as Exercise
from .workbench import Workbench as Workbench
