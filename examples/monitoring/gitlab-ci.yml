# For a shell runner on a login node, whose user has llmb-run and may submit jobs.
# Put nightly.sh beside this file, and add a pipeline schedule such as `0 2 * * *`.
nightly:
  tags: [login-node]
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"
  resource_group: llmb-nightly # one night at a time
  timeout: 5h
  variables:
    LLMB_INSTALL: /shared/llmb
    TEXTFILE: /shared/llmb/metrics/llmb.prom
    JUNIT: verdicts.xml
  script:
    - PATH=$HOME/.local/bin:$PATH ./nightly.sh
  artifacts:
    when: always
    reports:
      junit: verdicts.xml
