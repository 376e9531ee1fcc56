# The policy and the critic each have a torso of their own.
shared: false
