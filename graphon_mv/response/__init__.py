"""What the linearised equation gives: gradients, fluctuations, stability and branches."""
