# The default task over a Kilobot's infrared link: 9 bytes, twice a second, with no acknowledgement.
# A step lasts 0.5 s, so a packet arrives in the next step. One byte is left for the sender's id.
# The loss rate is an assumption: measure your own.
extends: quick
channel: {message_bits: 64, delay_steps: 1, drop: 0.1}
rounds:
  open: {steps: 1000000}
  gated: {steps: 1000000}
