"""How robust a classifier is around given inputs. Every proof goes through the same chains."""
