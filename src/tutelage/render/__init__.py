"""Messages to tokens and back, by the same code for training, generation and grading."""

from tutelage.render.kinds import BUILT_IN, choose_template
from tutelage.render.messages import has_reasoning
from tutelage.render.rendered import Rendered
from tutelage.render.renderer import Renderer

__all__ = ["BUILT_IN", "Rendered", "Renderer", "choose_template", "has_reasoning"]
