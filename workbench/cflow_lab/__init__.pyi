# The public names. Type checkers read this file, and `__init__.py` makes `__all__` from it.

from .alone import view as view
from .course.class_chart import class_chart as class_chart
from .course.exercises import check as check
from .course.gradebook import gradebook as gradebook
from .course.marking import Exercise as Exercise
from .course.predictions import explain as explain
from .course.predictions import guess as guess
from .workbench import Workbench as Workbench
