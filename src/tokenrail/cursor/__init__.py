"""An output's place in its constraint, in tokens. There is no model and no tensor here."""
