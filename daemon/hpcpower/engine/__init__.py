"""Events in, decisions out. The live daemon and the replay both drive it."""
