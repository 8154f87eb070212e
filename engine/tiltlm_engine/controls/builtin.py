"""The built-in controls. Importing a control's module registers its type."""

# ruff: noqa: F401 (all are exported)

from tiltlm_engine.controls.ban import Ban
from tiltlm_engine.controls.base import BiasControl, Control, RowView, Scope, StepControl, as_control, register_control
from tiltlm_engine.controls.constraint.control import Constraint
from tiltlm_engine.controls.grounded import Grounded
from tiltlm_engine.controls.guidance import Guidance
from tiltlm_engine.controls.logit_bias import LogitBias
from tiltlm_engine.controls.lookahead.control import Lookahead
from tiltlm_engine.controls.niwf import NIWF
from tiltlm_engine.controls.pplm.control import PPLM
from tiltlm_engine.controls.ppmi import PPMI
from tiltlm_engine.controls.probe import Probe
from tiltlm_engine.controls.steer import Steer
from tiltlm_engine.controls.valence import Valence
from tiltlm_engine.controls.verify import Verify
